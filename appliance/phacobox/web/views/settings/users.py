"""Accounts. Engineers manage only engineers: resetting a clinician would expose patient data."""

from flask import Blueprint, abort, g, render_template, request
from flask.typing import ResponseReturnValue

from phacobox.admin.accounts import INVITATION_DAYS, ROLES, Account, AccountList, Role
from phacobox.errors import InputError
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import (
    ADMINISTRATORS,
    CLINICIANS,
    SCOPES_BY_ROLE,
    TEACHERS,
    allow_roles,
)
from phacobox.web.context import context, get_user, is_teacher, log_action
from phacobox.web.queries import list_surgeons
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision

blueprint = Blueprint("users", __name__, url_prefix="/settings/users")


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def list_users() -> str:
    account_list = context.accounts.load_accounts()
    accounts = [
        account for account in account_list.accounts if account.role in _get_managed_roles()
    ]
    return render_template(
        "settings/users.html",
        accounts=sorted(accounts, key=lambda account: (account.disabled, account.key)),
        roles=_get_managed_roles(),
        invited=g.session.shown_once.pop("invited", ""),
        code=g.session.shown_once.pop("code", ""),
        uninvited=[name for name in list_surgeons() if not account_list.find_account(name)],
        days=INVITATION_DAYS,
    )


@blueprint.post("")
@allow_roles(ADMINISTRATORS)
def invite_user() -> ResponseReturnValue:
    role = forms.get_choice("role", ROLES)
    _require_managed_role(role)
    with context.accounts.edit_accounts() as account_list:
        account = account_list.add_account(request.form.get("name", ""), role)
        code = context.accounts.create_invitation(account)
    log_action("invited", detail=f"{account.name}, as {role}")
    return _show_code(account, code)


@blueprint.post("/reset")
@allow_roles(ADMINISTRATORS)
@check_revision(
    lambda: states.describe_account(_get_target_account(context.accounts.load_accounts()))
)
def reset_password() -> ResponseReturnValue:
    with context.accounts.edit_accounts() as account_list:
        account = _get_target_account(account_list)
        code = context.accounts.create_invitation(account)
    log_action("reset the password of", detail=account.name)
    return _show_code(account, code)


@blueprint.post("/access")
@allow_roles(ADMINISTRATORS)
@check_revision(
    lambda: states.describe_account(_get_target_account(context.accounts.load_accounts()))
)
def set_access() -> ResponseReturnValue:
    with context.accounts.edit_accounts() as account_list:
        account = _get_target_account(account_list)
        account.disabled = forms.is_checked("disabled")
        if account.disabled:  # Enabling it again must not revive any of these.
            account.tokens, account.invitation = [], ""
            context.sessions.end_account_sessions(account)
    action = "disabled" if account.disabled else "enabled"
    log_action(f"{action} the account of", detail=account.name)
    return redirect_to(".list_users", f"The account of {account.name} is {action}.")


@blueprint.post("/role")
@allow_roles(TEACHERS)
@check_revision(
    lambda: states.describe_account(_get_target_account(context.accounts.load_accounts()))
)
def set_role() -> ResponseReturnValue:
    with context.accounts.edit_accounts() as account_list:
        account = _get_target_account(account_list)
        if account.role not in CLINICIANS:  # Another engineer may know its password.
            raise InputError("an engineer’s account cannot become clinical; invite a new one")
        account.role = forms.get_choice("role", CLINICIANS)
        account.tokens = [x for x in account.tokens if x.scope in SCOPES_BY_ROLE[account.role]]
    log_action("changed the role of", detail=f"{account.name}, to {account.role}")
    return redirect_to(".list_users", f"{account.name} is now a {account.role}.")


def _get_managed_roles() -> tuple[Role, ...]:
    return ROLES if is_teacher() else ("engineer",)


def _require_managed_role(role: Role) -> None:
    if role not in _get_managed_roles():
        abort(403, "Only a teacher can manage the accounts of trainees and teachers.")


def _get_target_account(account_list: AccountList) -> Account:
    account = account_list.get_account(forms.get_text("name"))
    _require_managed_role(account.role)
    if account.key == get_user().key:
        raise InputError("you cannot do that to your own account; ask a colleague")
    return account


def _show_code(account: Account, code: str) -> ResponseReturnValue:
    g.session.shown_once.update(invited=account.name, code=code)
    return redirect_to(".list_users")
