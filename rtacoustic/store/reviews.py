"""A user's verdict on a stored event."""

import unicodedata
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from rtacoustic.files.labels import ANNOTATED, normalize_label

ReviewState = Literal["unreviewed", "confirmed", "relabelled", "rejected"]
REVIEW_STATES: tuple[ReviewState, ...] = get_args(ReviewState)
EventNumber = Annotated[int, Meta(ge=1, le=2**53)]

_MAX_LABEL_LENGTH = 200


class Review(Struct, forbid_unknown_fields=True):
    """`label` is required for `relabelled`; for `confirmed` it defaults to the model's label."""

    number: EventNumber
    review: ReviewState
    label: str | None = None

    def __post_init__(self) -> None:
        if self.review in ("unreviewed", "rejected"):
            self.label = None
        elif self.review == "relabelled":
            self.label = label = " ".join((self.label or "").split())
            if not normalize_label(label) or len(label) > _MAX_LABEL_LENGTH:
                raise ValueError(f"a label needs 1 to {_MAX_LABEL_LENGTH} characters")
            if any(unicodedata.category(character) == "Cc" for character in label):
                raise ValueError("a label cannot contain control characters")
            if normalize_label(label) == ANNOTATED:
                raise ValueError(f"the label '{ANNOTATED}' is reserved; choose another")
