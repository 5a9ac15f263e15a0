"""Message transport: ZeroMQ, CURVE and MQTT."""
