"""Text and HTML reports of training and evaluation."""
