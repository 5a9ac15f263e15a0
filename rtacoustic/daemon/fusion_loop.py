"""The main loop of multi-node fusion on live subscriptions."""

import logging
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from rtacoustic.fusion.core import BearingFusion
from rtacoustic.fusion.registry import TOO_FEW_NODES
from rtacoustic.messages.base import Message
from rtacoustic.messages.terminal import sanitize_text
from rtacoustic.transport.subscriber import Subscription

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05
_STATUS_INTERVAL_S = 1.0
_STARTUP_GRACE_S = 3.0  # long enough for every running node to send a status


def run_fusion(subscription: Subscription, fusion: BearingFusion) -> Iterator[Message]:
    """Yield fixes as they are computed and a status each second, forever. Logs problems once."""
    status_due_s = time.monotonic() + _STATUS_INTERVAL_S
    logged_problems: dict[object, str] = {}
    grace_end_s = time.monotonic() + _STARTUP_GRACE_S
    # Monotonic time: a step of the system clock must not make every node time out.
    epoch_s = time.time() - time.monotonic()
    while True:
        poll_deadline_s = time.monotonic() + _POLL_INTERVAL_S
        while (remaining_s := poll_deadline_s - time.monotonic()) > 0:
            if message := subscription.poll(remaining_s):
                fusion.handle_message(message, epoch_s + time.monotonic())
        now_s = time.monotonic()
        yield from fusion.compute_fixes(epoch_s + now_s)
        if now_s >= status_due_s:
            status_due_s = now_s + _STATUS_INTERVAL_S
            problems = fusion.collect_problems(epoch_s + now_s)
            if now_s < grace_end_s:
                problems.pop(TOO_FEW_NODES, None)
            _log_problem_changes(logged_problems, problems)
            logged_problems = problems
            status = fusion.build_status(epoch_s + now_s)
            status.time = datetime.now(UTC)
            yield status


def _log_problem_changes(previous: dict[object, str], current: dict[object, str]) -> None:
    for key, problem in current.items():
        if key not in previous:
            logger.warning("%s", sanitize_text(problem))
    if previous and not current:
        logger.info("every node is in use again")
