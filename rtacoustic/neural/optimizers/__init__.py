"""Optimisers.

Each is a generator `(objective, parameters, options)` that updates `parameters` in place and yields
the loss after every epoch. It returns when it can no longer reduce the loss; the epoch loop in
`fit` may stop it earlier.
"""
