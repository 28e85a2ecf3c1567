"""Signing in and out, the first account, and accepting an invitation."""

import re
from urllib.parse import quote

from flask import Blueprint, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import generate_csrf

from phacobox.admin.accounts import Account
from phacobox.cases.retention import validate_first_rule
from phacobox.errors import InputError
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, EVERYONE, allow_roles
from phacobox.web.context import context, get_client_address, get_user, log_action, update_config
from phacobox.web.template_filters import format_sentence

blueprint = Blueprint("auth", __name__)
LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@blueprint.route("/login", methods=["GET", "POST"])
@allow_roles(None)
def sign_in() -> ResponseReturnValue:
    needs_teacher = context.accounts.get_setup_code() is not None
    authenticators = {"password": _authenticate_password, "code": _authenticate_invitation}
    if needs_teacher or request.method == "POST":
        authenticators["setup"] = _authenticate_setup_code
    if (form := request.values.get("form", "")) not in authenticators:
        form = "password" if context.accounts.load_accounts().accounts else "setup"
    message = ""
    if request.method == "POST":
        try:
            return _start_session(authenticators[form]())
        except InputError as error:
            message = format_sentence(str(error))
    rules = forms.RETENTION_RULES if context.config.retention.rule == "unset" else {}
    values = {"error": message, "needs_teacher": needs_teacher, "retention_rules": rules}
    page = render_template(f"login/{form}.html", **values)
    return page, 400 if message else 200


@blueprint.post("/logout")
@allow_roles(EVERYONE)
def sign_out() -> ResponseReturnValue:
    log_action("signed out")
    context.sessions.end_session(session["key"])
    session.clear()
    return redirect(url_for(".sign_in"), 303)


@blueprint.get("/")
@allow_roles(EVERYONE)
def redirect_home() -> ResponseReturnValue:
    return redirect(_get_home_url())


@blueprint.get("/still-here")
@allow_roles(EVERYONE)
def keep_alive() -> ResponseReturnValue:
    """Reset the idle timeout, and tell site.js the session's account and current CSRF token."""
    return "", 204, {"X-Account": quote(get_user().name), "X-CSRFToken": generate_csrf()}


def _authenticate_password() -> Account:
    name, password = request.form.get("username", ""), request.form.get("password", "")
    address, known = get_client_address(), context.accounts.load_accounts().find_account(name)
    with context.rate_limiter.limit_failures(address, name, known.password if known else ""):
        if account := context.accounts.authenticate_password(name, password):
            return account
        # An unknown name is not logged: it may be a password typed into the wrong field.
        logged_name = known.name if known else ""
        context.audit.record_event(logged_name, "failed to sign in", address=address)
        raise InputError("the name or the password is wrong")


def _authenticate_setup_code() -> Account:
    role, password = forms.get_choice("role", ADMINISTRATORS), forms.get_new_password()
    retention = context.config.retention
    if needs_rule := retention.rule == "unset":
        rule = forms.get_choice("rule", ["", *forms.RETENTION_RULES]) or "unset"
        retention = retention.model_copy(update={"rule": rule})
    code, name = forms.get_text("code"), request.form.get("username", "")
    with context.rate_limiter.limit_failures(get_client_address()):
        context.accounts.check_setup_code(code)
    if needs_rule:
        validate_first_rule(context.store, retention)
    g.account = context.accounts.create_first_account(code, name, role, password)
    if needs_rule:
        update_config("retention", rule=retention.rule)
    log_action("used the setup code", detail=role)
    context.accounts.get_setup_code()  # After an engineer, generates a code for the first teacher.
    return get_user()


def _authenticate_invitation() -> Account:
    password = forms.get_new_password()
    with context.rate_limiter.limit_failures(get_client_address()):
        g.account = context.accounts.accept_invitation(forms.get_text("code"), password)
    log_action("set a password by invitation")
    return get_user()


def _start_session(account: Account) -> ResponseReturnValue:
    context.sessions.end_session(session.get("key", ""))
    session.clear()
    session["key"], g.account = context.sessions.create_session(account), account
    log_action("signed in")
    next_url = request.args.get("next", "")
    return redirect(next_url if LOCAL_PATH.fullmatch(next_url) else _get_home_url(), 303)


def _get_home_url() -> str:
    return url_for("settings.show_health" if get_user().role == "engineer" else "cases.list_cases")
