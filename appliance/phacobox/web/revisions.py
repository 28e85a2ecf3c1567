"""Optimistic locking for forms.

A form carries a revision: a digest of each stored value that it overwrites or acts on. If one of
those values has changed by the time the form is submitted, the request fails with status 409.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import wraps
from typing import ParamSpec, TypeVar

from flask import request
from pydantic import TypeAdapter, ValidationError
from werkzeug.exceptions import Conflict

from phacobox.errors import InputError
from phacobox.web.context import context

FormState = Mapping[str, object]  # Stored values by title, as a conflict message shows them.
P = ParamSpec("P")
T = TypeVar("T")
_REVISION = TypeAdapter(dict[str, str])


class StaleFormError(Conflict):
    def __init__(self, changes: FormState) -> None:
        values = "; ".join(f"{title}: {value or 'none'}" for title, value in changes.items())
        super().__init__(f"Not saved: this has changed since the page was loaded. Now {values}.")
        self.revision = encode_revision(changes)  # Submitting this as well overrides the changes.


def encode_revision(state: FormState) -> str:
    return json.dumps({title: _compute_digest(value) for title, value in state.items()})


def check_revision(describe: Callable[P, FormState]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Run the view only if `describe`, called with its arguments, matches the form's revision.

    As with If-Match, a request without a revision is unconditional. Pages always send one.
    """

    def decorate(view: Callable[P, T]) -> Callable[P, T]:
        @wraps(view)
        def run_view(*args: P.args, **kwargs: P.kwargs) -> T:
            digests = _read_revision()  # Before the lock, because it reads the request body.
            with context.edit_lock:
                if digests is not None:
                    _require_unchanged(describe(*args, **kwargs), digests)
                return view(*args, **kwargs)

        vars(run_view)["checks_revision"] = True
        return run_view

    return decorate


def _read_revision() -> dict[str, str] | None:
    """Merge the form's `revision` fields; later ones take precedence."""
    try:
        revisions = [_REVISION.validate_json(text) for text in request.form.getlist("revision")]
    except ValidationError as error:
        raise InputError("the form's revision is invalid; reload the page") from error
    return dict(item for revision in revisions for item in revision.items()) if revisions else None


def _require_unchanged(state: FormState, digests: dict[str, str]) -> None:
    changed = [title for title in state if digests.get(title) != _compute_digest(state[title])]
    if changed:
        raise StaleFormError({title: state[title] for title in changed})


def _compute_digest(value: object) -> str:
    return hashlib.sha256(str(value).encode(errors="replace")).hexdigest()[:12]
