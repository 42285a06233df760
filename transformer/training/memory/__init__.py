"""The memory that training needs on a device, and the settings that make a run fit."""
