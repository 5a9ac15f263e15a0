"""Feed-forward networks: layers, losses, optimisers, scaling, PCA and the model file."""
