"""The SQLite index of the case directories. It is derived data: rebuilt, never migrated."""

import logging
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sqlite_utils import Database

from phacobox.storage.case import list_case_ids
from phacobox.storage.case_directory import CaseDirectory, compute_change_stamp
from phacobox.storage.index_rows import TableRows, compute_index_rows
from phacobox.storage.index_schema import DETAIL_TABLES, SCHEMA_VERSION, create_tables
from phacobox.storage.person_names import make_person_key
from phacobox.util.files import lock_directory

INDEX_FILE = "index.sqlite"
BUSY_TIMEOUT_S = 60
CASES_PER_INSERT = 200
PRAGMAS = (
    "synchronous = FULL",
    "secure_delete = ON",
    "temp_store = MEMORY",  # A large sort would otherwise write patient references to /var/tmp.
    # Before SQLite 3.51.3, a checkpoint concurrent with another process's write can corrupt the
    # file. The checkpoint of the last connection to close has exclusive access.
    "wal_autocheckpoint = 0",
)

Row = dict[str, Any]
Parameters = Sequence[object] | Mapping[str, object]
ResultT = TypeVar("ResultT")
log = logging.getLogger(__name__)


class CaseIndex:
    """Each call opens its own connection, so any thread may call and a deleted file is noticed."""

    def __init__(self, file: Path, cases_directory: Path) -> None:
        self._file, self._cases_directory = file, cases_directory
        self._memory_database: Database | None = None
        self._memory_lock = threading.Lock()
        self._is_stale = True  # A crash may have come between a file's change and its row's.

    def query(self, sql: str, values: Parameters = ()) -> list[Row]:
        """Run `sql`, on an in-memory index if the disk is full."""
        parameters = dict(values) if isinstance(values, Mapping) else values
        try:
            return self._run(lambda database: list(database.query(sql, parameters)))
        except sqlite3.OperationalError:  # An error in `sql` itself is raised again below.
            self._is_stale = True
            with self._memory_lock:
                if self._memory_database is None:
                    self._memory_database = _connect(":memory:")
                    create_tables(self._memory_database)
                self._synchronise(self._memory_database)
                return list(self._memory_database.query(sql, parameters))

    def update_cases(self, *case_ids: str) -> None:
        """Never fails: the directories are already stored, and their rows can follow later."""
        try:
            self._run(lambda database: self._write_rows(database, case_ids))
        except sqlite3.OperationalError as error:
            self._is_stale = True
            log.warning("%s cannot be written: %s", self._file, error)

    def mark_stale(self) -> None:
        """Make the next call compare every case directory with its row."""
        self._is_stale = True

    def rebuild(self, *, force: bool = True) -> None:
        """Without `force`, keep an index that another process has just rebuilt."""
        with lock_directory(self._cases_directory):
            if not force:
                with _connect(self._file) as database:
                    if _is_current(database):
                        return
            for suffix in ("-wal", "-shm", ""):
                Path(f"{self._file}{suffix}").unlink(missing_ok=True)
            with _connect(self._file) as database:
                database.enable_wal()
                with _write_transaction(database):
                    create_tables(database)
                self._synchronise(database)
                database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")  # marks it complete

    def _run(self, operation: Callable[[Database], ResultT]) -> ResultT:
        """`operation` runs a second time if the file proves to be corrupt."""
        try:
            with self._open() as database:
                if _is_current(database):
                    if self._is_stale:
                        self._synchronise(database)
                        self._is_stale = False
                    return operation(database)
            self.rebuild(force=False)
        except sqlite3.DatabaseError as error:
            # Python raises the base class only for SQLITE_CORRUPT and SQLITE_NOTADB.
            if type(error) is not sqlite3.DatabaseError and "file format" not in str(error):
                raise
            log.warning("The index is corrupt, and is being rebuilt from the case directories")
            self.rebuild()
        with self._open() as database:
            return operation(database)

    @contextmanager
    def _open(self) -> Iterator[Database]:
        with lock_directory(self._cases_directory, shared=True), _connect(self._file) as database:
            yield database

    def _synchronise(self, database: Database) -> None:
        indexed = dict(database.execute("SELECT id, stamp FROM cases"))
        root = self._cases_directory
        stamps = {id: compute_change_stamp(f"{root}/{id}") for id in list_case_ids(root)}
        changed_ids = [id for id in indexed | stamps if indexed.get(id) != stamps.get(id)]
        for start in range(0, len(changed_ids), CASES_PER_INSERT):
            self._write_rows(database, changed_ids[start : start + CASES_PER_INSERT])

    def _write_rows(self, database: Database, case_ids: Sequence[str]) -> None:
        # The write lock comes first, so that of two writers the later one reads the later files.
        with _write_transaction(database):
            tables: TableRows = defaultdict(list)
            for case_id in dict.fromkeys(case_ids):
                database.execute("DELETE FROM cases WHERE id = ?", [case_id])
                for name in DETAIL_TABLES:
                    database.execute(f"DELETE FROM {name} WHERE case_id = ?", [case_id])
                if (path := self._cases_directory / case_id).is_dir():
                    for name, rows in compute_index_rows(CaseDirectory(path)).items():
                        key = {"case_id": case_id} if name in DETAIL_TABLES else {}
                        tables[name] += [row | key for row in rows]
            for name, rows in tables.items():
                database.table(name).insert_all(rows)


def _connect(file: Path | str) -> Database:
    connection = sqlite3.connect(
        file, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
    )
    try:
        for pragma in PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        # SQLite's lower() handles only ASCII.
        connection.create_function("folded", 1, lambda text: text and make_person_key(text))
        return Database(connection, execute_plugins=False)
    except sqlite3.Error:
        connection.close()
        raise


@contextmanager
def _write_transaction(database: Database) -> Iterator[None]:
    with database.conn:
        database.execute("BEGIN IMMEDIATE")
        yield


def _is_current(database: Database) -> bool:
    return bool(database.execute("PRAGMA user_version").fetchone()[0] == SCHEMA_VERSION)
