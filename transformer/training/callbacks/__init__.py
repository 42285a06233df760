"""Parts that watch or steer a run. They import no MindSpore, so that they are checked before it."""
