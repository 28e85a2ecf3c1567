"""The current user's password and API tokens."""

from flask import Blueprint, g, render_template, request, session
from flask.typing import ResponseReturnValue

from phacobox.admin.accounts import add_token, hash_password
from phacobox.errors import InputError
from phacobox.web import forms
from phacobox.web.auth.policy import EVERYONE, SCOPES_BY_ROLE, allow_roles
from phacobox.web.context import context, get_client_address, get_user, log_action
from phacobox.web.responses import redirect_to

blueprint = Blueprint("account", __name__, url_prefix="/account")
SCOPE_TITLES = {"cases": "Cases and results", "metrics": "Prometheus metrics"}


@blueprint.get("")
@allow_roles(EVERYONE)
def show_account() -> str:
    scopes = {scope: SCOPE_TITLES[scope] for scope in SCOPES_BY_ROLE[get_user().role]}
    secret = g.session.shown_once.pop("token", "")
    return render_template("account.html", scopes=scopes, titles=SCOPE_TITLES, secret=secret)


@blueprint.post("/password")
@allow_roles(EVERYONE)
def change_password() -> ResponseReturnValue:
    name = get_user().name
    with context.rate_limiter.limit_failures(get_client_address(), name, get_user().password):
        if not context.accounts.authenticate_password(name, request.form.get("current", "")):
            raise InputError("the current password is wrong")
    hashed = hash_password(forms.get_new_password())
    with context.accounts.edit_accounts() as account_list:
        account = account_list.get_account(name)
        account.password, account.tokens = hashed, []
    session["key"] = context.sessions.create_session(account)
    log_action("changed their password")
    return redirect_to(
        ".show_account", "Password changed. Your other sessions and your API tokens have ended."
    )


@blueprint.post("/tokens")
@allow_roles(EVERYONE)
def create_token() -> ResponseReturnValue:
    scope = forms.get_choice("scope", SCOPES_BY_ROLE[get_user().role])
    label = forms.get_text("label", 60) or "Token"
    with context.accounts.edit_accounts() as account_list:
        secret = add_token(account_list.get_account(get_user().name), label, scope)
    g.session.shown_once["token"] = secret
    log_action("made a token", detail=scope)
    return redirect_to(".show_account")


@blueprint.post("/tokens/revoke")
@allow_roles(EVERYONE)
def revoke_token() -> ResponseReturnValue:
    with context.accounts.edit_accounts() as account_list:
        account = account_list.get_account(get_user().name)
        account.tokens = [token for token in account.tokens if token.id != forms.get_text("token")]
    log_action("revoked a token")
    return redirect_to(".show_account", "Token revoked.")
