"""Self-pipe wakeup of a blocked thread from another thread, a signal or a C callback."""

import os
import select
from contextlib import suppress


class WakeupPipe:
    """A non-blocking self-pipe. C code signals it by writing a byte to `fd`."""

    def __init__(self) -> None:
        read_fd, self.fd = os.pipe()
        os.set_blocking(read_fd, False)
        os.set_blocking(self.fd, False)
        # Closed only with the last reference, so no callback writes to a reused descriptor.
        self._read_fd = read_fd
        self._poll = select.poll()
        self.register_fd(read_fd)

    def __del__(self) -> None:
        os.close(self._read_fd)
        os.close(self.fd)

    def register_fd(self, fd: int) -> None:
        """Also wake when `fd` becomes readable."""
        self._poll.register(fd, select.POLLIN)

    def wake_up(self) -> None:
        with suppress(BlockingIOError):  # the pipe is full, so a wakeup is already pending
            os.write(self.fd, b"\0")

    def wait(self, timeout_s: float) -> None:
        """Block until signalled or for `timeout_s`; a pending signal returns immediately."""
        for fd, _ in self._poll.poll(max(timeout_s, 0.0) * 1000):
            if fd == self._read_fd:
                os.read(fd, 65536)
