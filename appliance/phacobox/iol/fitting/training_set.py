"""Selects the eyes and the candidate predictors for a refit."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from phacobox.errors import InputError
from phacobox.iol.eye_batch import PREDICTORS, EyeBatch
from phacobox.iol.quantities import EXCLUSIONS, OPTIONAL_QUANTITIES, QUANTITIES
from phacobox.iol.simulation import PATIENT_PREFIX
from phacobox.iol.table_reader import BiometryTable

MIN_PATIENTS = 50
MAX_EYES = 10_000


@dataclass(frozen=True)
class IolTrainingSet:
    eyes: EyeBatch
    patients: np.ndarray  # numbered from zero
    candidates: tuple[str, ...] = PREDICTORS
    simulated: bool = False
    notices: tuple[str, ...] = ()


def get_measured_position(eyes: EyeBatch, target: str) -> np.ndarray:
    """Return the postoperative IOL position, in right-eye coordinates."""
    if target == "equator":
        return np.column_stack([eyes.values["post_acd_mm"] + eyes.values["post_lt_mm"] / 2])
    unit = "mm" if target == "decentration" else "deg"
    return eyes.to_right_eye_matrix([f"post_{target}_x_{unit}", f"post_{target}_y_{unit}"])


def build_training_set(data: BiometryTable, *, one_eye_per_patient: bool = False) -> IolTrainingSet:
    """Omit invalid rows and excluded eyes, and list them in `notices`."""
    table, kept = data.table, data.usable
    if len(kept) > MAX_EYES:
        raise InputError(f"{table.name}: more than the limit of {MAX_EYES:,} eyes for a fit")
    notices = [f"Left out: {line}" for line in data.format_errors()] + data.notices
    for name, title in EXCLUSIONS.items():
        excluded = kept & (data.eyes.values.get(name, 0) == 1)
        if excluded.any():
            lines = ", ".join(str(table.rows[index].line) for index in np.flatnonzero(excluded))
            notices.append(f"Left out for {title}, as in the study: {table.name}, rows {lines}")
            kept &= ~excluded
    patients = _get_patient_ids(data, np.flatnonzero(kept).tolist(), one_eye_per_patient)
    if len(set(patients)) < MIN_PATIENTS:
        raise InputError(
            f"{table.name}: too few eyes: {len(patients)} usable, from {len(set(patients))} "
            f"patients; a fit needs at least {MIN_PATIENTS} patients"
        )
    eyes, candidates = data.eyes.take(kept), list(PREDICTORS)
    for name in OPTIONAL_QUANTITIES:
        missing = np.isnan(eyes.values[name]).sum() if name in eyes.values else len(eyes)
        if missing:
            candidates.remove(name)
            title = QUANTITIES[name].title
            notices.append(f"Not a candidate: {title}, missing in {missing} of {len(eyes)} eyes")
    # Numbered by first appearance, so that the folds do not depend on the IDs.
    numbers = {patient: number for number, patient in enumerate(dict.fromkeys(patients))}
    simulated = any(patient.startswith(PATIENT_PREFIX) for patient in numbers)
    numbered = np.array([numbers[patient] for patient in patients])
    return IolTrainingSet(eyes, numbered, tuple(candidates), simulated, tuple(notices))


def _get_patient_ids(data: BiometryTable, kept: list[int], one_eye_per_patient: bool) -> list[str]:
    if not data.patients:
        if one_eye_per_patient:
            return [str(index) for index in kept]
        raise InputError(
            f"{data.table.name}: no column patient_id, which keeps a patient's two eyes in one "
            "split; add it or, if each row is another patient, give --one-eye-per-patient"
        )
    counts = Counter((data.patients[index], data.sides[index]) for index in kept)
    for index in kept:
        row, patient = data.table.rows[index], data.patients[index]
        if not patient:
            raise row.error("", "no patient ID")
        if counts[patient, data.sides[index]] > 1:
            raise row.error("", "a later row has this patient and eye; keep one")
    return [data.patients[index] for index in kept]
