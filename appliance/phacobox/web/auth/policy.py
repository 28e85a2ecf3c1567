"""Authorises every request. A route without an access rule fails at startup."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from flask import Flask, abort, current_app, g, redirect, request, session, url_for
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized
from werkzeug.wrappers import Response

from phacobox.admin.accounts import ROLES, Account, Role, TokenScope
from phacobox.web.auth.case_access import Permission, open_case
from phacobox.web.context import context

EVERYONE: tuple[Role, ...] = ROLES
CLINICIANS: tuple[Role, ...] = ("trainee", "teacher")
TEACHERS: tuple[Role, ...] = ("teacher",)
ADMINISTRATORS: tuple[Role, ...] = ("teacher", "engineer")
SCOPES_BY_ROLE: dict[str, list[TokenScope]] = {
    "trainee": ["cases"],
    "teacher": ["cases", "metrics"],
    "engineer": ["metrics"],
}
API_SCOPES: dict[str, TokenScope] = {"api": "cases", "metrics": "metrics"}  # By first path segment.
MAX_FORM_BYTES = 200_000

ViewT = TypeVar("ViewT", bound=Callable[..., Any])


@dataclass(frozen=True)
class AccessRule:
    roles: tuple[Role, ...] | None  # None is public.
    case: Permission | None = None
    token: TokenScope | None = None
    background: bool = False
    max_bytes: int = MAX_FORM_BYTES


def allow_roles(
    roles: tuple[Role, ...] | None,
    *,
    case: Permission | None = None,
    token: TokenScope | None = None,
    background: bool = False,
    max_bytes: int = MAX_FORM_BYTES,
) -> Callable[[ViewT], ViewT]:
    """Declare a view's access rule.

    With `case`, the view receives an AuthorisedCase in place of `<case_id>`. With `token`, it needs
    a bearer token instead of a session. A `background` request does not extend the session.
    """

    def declare(view: ViewT) -> ViewT:
        vars(view)["rule"] = AccessRule(roles, case, token, background, max_bytes)
        return view

    return declare


def get_access_rule(app: Flask, endpoint: str) -> AccessRule:
    return cast(AccessRule, vars(app.view_functions[endpoint])["rule"])


def can_access(endpoint: str) -> bool:
    return g.account.role in (get_access_rule(current_app, endpoint).roles or EVERYONE)


def validate_access_rules(app: Flask) -> None:
    for route in app.url_map.iter_rules():
        if not hasattr(app.view_functions[route.endpoint], "rule"):
            raise RuntimeError(f"{route} must declare its access rule with @allow_roles")
        if ("case_id" in route.arguments) != bool(get_access_rule(app, route.endpoint).case):
            raise RuntimeError(f"{route} must declare `case` if and only if it has <case_id>")


def authorise_request() -> Response | None:
    endpoint = request.endpoint
    rule = get_access_rule(current_app, endpoint) if endpoint else _get_unrouted_rule()
    request.max_content_length = rule.max_bytes
    if rule.roles is None:
        return None
    active = not rule.background and "X-Background" not in request.headers
    account = _authenticate_token(rule.token) if rule.token else _resume_session(active)
    if not account:
        if request.method != "GET" or is_script_request():
            abort(401, "You have been signed out. Sign in again in another tab, then retry.")
        return redirect(url_for("auth.sign_in", next=request.full_path.removesuffix("?")))
    g.account = account
    if account.role not in rule.roles:
        abort(403, f"This page is not open to {account.role}s.")
    if rule.case and request.view_args:
        request.view_args["case"] = open_case(request.view_args.pop("case_id"), rule.case)
    return None


def _get_unrouted_rule() -> AccessRule:
    """A request without a route is authenticated too, before it gets its 404 or 405."""
    return AccessRule(EVERYONE, token=get_api_scope())


def get_api_scope() -> TokenScope | None:
    """Return the token scope of the request's path, or None if it is not part of the API."""
    return API_SCOPES.get(request.path.split("/")[1])


def _resume_session(active: bool) -> Account | None:
    key, idle_s = session.get("key", ""), context.config.site.idle_minutes * 60
    found = context.sessions.resume_session(key, context.accounts.load_accounts(), idle_s, active)
    g.session, account = found or (None, None)
    return account


def is_script_request() -> bool:
    return request.headers.get("X-Requested-With") == "script"


def _authenticate_token(scope: TokenScope) -> Account:
    token = request.authorization and request.authorization.token
    if token and (account := context.accounts.authenticate_token(token, scope)):
        context.rate_limiter.count_request(account.key)
        return account
    message = f"This needs a token for {scope}, sent as “Authorization: Bearer TOKEN”."
    raise Unauthorized(message, www_authenticate=WWWAuthenticate("bearer"))
