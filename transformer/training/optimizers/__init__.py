"""Update rules, and the optimizer that gives each weight to one of them."""
