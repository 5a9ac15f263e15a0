"""Detection of echolocation clicks and other very short pulses, and of their trains."""
