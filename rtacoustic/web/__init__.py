"""The live view: a web page and Prometheus metrics, fed by subscriptions to daemons."""
