"""The records that the pipeline returns and subscribers receive."""
