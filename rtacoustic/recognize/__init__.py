"""Sound classification with open-set rejection."""
