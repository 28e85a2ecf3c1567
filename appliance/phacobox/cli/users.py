"""`phacobox users`: lists the web accounts, or resets a password."""

import argparse

from phacobox.admin.accounts import INVITATION_DAYS, AccountStore
from phacobox.admin.audit_log import CONSOLE_ACTOR, AuditLog
from phacobox.storage.store import Store
from phacobox.util.privileges import switch_to_owner


def run(arguments: argparse.Namespace) -> None:
    switch_to_owner(arguments.data)
    store = Store(arguments.data, create=False)
    accounts = AccountStore(store)
    if arguments.reset:
        with accounts.edit_accounts() as account_list:
            account = account_list.get_account(arguments.reset)
            code = accounts.create_invitation(account)
        AuditLog(store).record_event(CONSOLE_ACTOR, "reset the password of", detail=account.name)
        print(f"The code for {account.name} works once, for {INVITATION_DAYS} days: {code}")
        return
    for account in accounts.load_accounts().accounts:
        state = " (disabled)" if account.disabled else " (invited)" if account.invitation else ""
        print(f"{account.role:9}{account.name}{state}")
    if setup_code := accounts.get_setup_code():
        print(f"No teacher has an account yet. The setup code is {setup_code}")
