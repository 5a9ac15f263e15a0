"""Logging for a connection that retries indefinitely."""

import logging


class ConnectionLog:
    """Suppresses consecutive duplicate warnings until the connection succeeds."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._last_warning = ""

    def warn_once(self, message: str) -> None:
        if message != self._last_warning:
            self._logger.warning("%s", message)
        self._last_warning = message

    def report_connected(self, peer: object, always: bool = False) -> None:
        """Log the connection to `peer` if a warning preceded it, or if `always` is set."""
        if always or self._last_warning:
            self._logger.info("connected to %s", peer)
        self._last_warning = ""
