"""Feature selection: mRMR, SVM-RFE and cat swarm optimisation (CSO)."""
