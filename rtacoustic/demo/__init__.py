"""Hardware-free demos: simulate a scene, train models, and replay it through the daemon."""
