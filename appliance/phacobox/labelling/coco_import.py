"""Imports COCO labels: corrections to exported frames, and frames labelled elsewhere."""

import hashlib
import json
import secrets
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from phacobox.config.privacy import PrivacySettings
from phacobox.constants import ANATOMY
from phacobox.datasets.coco_reader import CocoImage, decode_mask, parse_coco_images
from phacobox.datasets.masks import LABELS, Masks, apply_occlusion, merge_by_label
from phacobox.errors import InputError
from phacobox.labelling import coco_export, frame_store
from phacobox.labelling.coco_export import compute_mask_digest, compute_pseudonym
from phacobox.labelling.frame_store import IMPORTED, MAX_FRAMES, FrameStore, StoredFrame
from phacobox.storage.labels import FrameLabel
from phacobox.video.frame import resize_antialiased
from phacobox.video.images import encode_jpeg, read_image

MAX_MEMBER_BYTES, MAX_LABEL_FILES = 100 * 10**6, 10
ImportStatus = Literal[
    "updated", "added", "unchanged", "in conflict", "unlabelled", "deleted", "without a picture"
]


def import_labels(
    frames: FrameStore, file: Path, name: str, by: str, privacy: PrivacySettings
) -> dict[ImportStatus, list[str]]:
    """Validate all of a ZIP or JSON file, then apply it. Return the image names by status."""
    with frames.store.create_staging_directory() as staging_directory, ExitStack() as stack:
        try:
            is_zip = stack.enter_context(file.open("rb")).read(2) == b"PK"
            archive = stack.enter_context(zipfile.ZipFile(file)) if is_zip else None
            upload = _LabelUpload(file, name, archive)
            plan = _ImportPlan(frames, upload, staging_directory, by, privacy)
            for entry in upload.list_entries():
                plan.plan_entry(entry)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{name}: this ZIP file is damaged, or has a password") from error
        names = defaultdict(list)
        for image_name, status in plan.statuses.values():
            names[status].append(image_name)
        frame_store.require_frame_capacity([*plan.stored.values()], len(names.get("added", [])))
        for apply_change in plan.changes.values():
            apply_change()
    return dict(names)


class _LabelUpload:
    """Never extracts a member under its own name, which is untrusted."""

    def __init__(self, file: Path, name: str, archive: zipfile.ZipFile | None) -> None:
        self._file, self.name, self._archive = file, name, archive
        self._members: dict[str, list[zipfile.ZipInfo]] = {}
        for member in archive.infolist() if archive else []:
            self._members.setdefault(_parse_path(member.filename).name, []).append(member)

    def list_entries(self) -> list[CocoImage]:
        if self._archive:  # CVAT writes one file per subset.
            names = [name for name in self._members if PurePosixPath(name).match("instances*.json")]
            members = [member for name in names for member in self._members[name]]
            if not 0 < len(members) <= MAX_LABEL_FILES:
                expected = f"1 to {MAX_LABEL_FILES} files called instances*.json"
                raise InputError(f"{self.name}: expected {expected} in it")
            entries = [x for y in members for x in parse_coco_images(self._read(y), self.name)]
        else:
            self._check_size(self._file.stat().st_size)
            entries = parse_coco_images(self._file.read_bytes(), self.name)
        if len(entries) > MAX_FRAMES:
            raise InputError(f"{self.name}: over the limit of {MAX_FRAMES:,} frames")
        return entries

    def read_member(self, file_name: str) -> bytes | None:
        path = _parse_path(file_name)
        members = self._members.get(path.name, [])
        depth = len(path.parts)
        exact = [x for x in members if _parse_path(x.filename).parts[-depth:] == path.parts]
        if len(members := exact or members) > 1:
            raise InputError(f"{self.name}: more than one file is called {file_name[:100]}")
        return self._read(members[0]) if members else None

    def read_unoccluded_masks(self, entry: CocoImage) -> Masks:
        """Return the masks that were exported with `entry`, if this is Phacobox's own file."""
        try:
            encoded = self._unoccluded.get(_parse_path(entry.file_name).stem, {})
            return {x: decode_mask(encoded[x], entry.size[::-1]) for x in LABELS if x in encoded}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.name}: {coco_export.UNOCCLUDED_MEMBER} is damaged") from error

    @cached_property
    def _unoccluded(self) -> dict[str, Any]:
        return dict(json.loads(self.read_member(coco_export.UNOCCLUDED_MEMBER) or b"{}"))

    def _read(self, member: zipfile.ZipInfo) -> bytes:
        assert self._archive
        self._check_size(member.file_size)
        with self._archive.open(member) as stream:
            return stream.read(MAX_MEMBER_BYTES)

    def _check_size(self, size: int) -> None:
        if size > MAX_MEMBER_BYTES:
            limit = f"{MAX_MEMBER_BYTES // 10**6} MB for the labels, and for each image"
            raise InputError(f"{self.name}: the limit is {limit}")


class _ImportPlan:
    def __init__(
        self,
        frames: FrameStore,
        upload: _LabelUpload,
        staging_directory: Path,
        author: str,
        privacy: PrivacySettings,
    ) -> None:
        self._frames, self._upload, self._staging_directory = frames, upload, staging_directory
        self._author, self._privacy = author, privacy
        self.stored = {frame.label.id: frame for frame in frames.list_frames()}
        self.statuses: dict[str, tuple[str, ImportStatus]] = {}  # With the image's name.
        self.changes: dict[str, Callable[[], object]] = {}
        self._digests: dict[str, str] = {}
        store = frames.store
        self._deleted = {compute_pseudonym(x.name) for x in store.deleted_directory.iterdir()}
        self._cases = {compute_pseudonym(x.name): x.name for x in store.cases_directory.iterdir()}
        self._default_surgery = secrets.token_hex()  # Frames without one are never split up.

    def plan_entry(self, entry: CocoImage) -> None:
        name = entry.file_name[:100]
        match = coco_export.EXPORTED_STEM.fullmatch(_parse_path(entry.file_name).stem)
        surgery, label_id, state, exported_digest = match.groups() if match else [""] * 4
        masks = _resize_masks(entry)
        digest = compute_mask_digest(masks)
        is_untouched = digest == exported_digest
        # CVAT also exports frames that nobody labelled, which must not be learned as background.
        if not masks and not (is_untouched and state == "done"):
            self.statuses[entry.file_name] = name, "unlabelled"
            return
        image = None if label_id in self.stored else self._upload.read_member(entry.file_name)
        if not label_id:
            label_id = hashlib.sha256(image).hexdigest()[:12] if image else entry.file_name
        status: ImportStatus
        if label_id in self._digests:  # Listed twice.
            if digest != self._digests[label_id]:
                self.changes.pop(label_id, None)
                self.statuses[label_id] = name, "in conflict"
            return
        self._digests[label_id] = digest
        if (match or image) and label_id in self.stored:
            status = self._plan_update(self.stored[label_id], entry, masks, exported_digest)
        elif surgery in self._deleted:
            status = "deleted"
        elif is_untouched and state == "proposed":
            status = "unlabelled"
        elif image is None:
            status = "without a picture"
        else:
            surgery = surgery or compute_pseudonym(entry.surgery or self._default_surgery)
            status = self._plan_addition(label_id, surgery, entry, masks, image)
        self.statuses[label_id] = name, status

    def _plan_update(
        self, frame: StoredFrame, entry: CocoImage, masks: Masks, exported_digest: str | None
    ) -> ImportStatus:
        """A three-way merge: a frame that was edited here since the export is a conflict."""
        if frame.label.state == "discarded":
            return "deleted"
        if frame_store.compute_stored_size(entry.size) != frame.label.size:
            raise self._build_size_error(entry)
        stored, visible_by_digest = frame.decode_masks(), {}
        for identified in (False, True):
            visible = coco_export.find_exported_pixels(frame, stored, self._privacy, identified)
            exported = {name: mask & visible for name, mask in stored.items()}
            visible_by_digest[compute_mask_digest(exported)] = visible
        if (digest := compute_mask_digest(masks)) in visible_by_digest:
            return "unchanged"
        if exported_digest in visible_by_digest:
            visible = visible_by_digest[exported_digest]
        elif digest == exported_digest or frame.label.import_digest != compute_mask_digest(stored):
            return "in conflict"
        else:  # Only imports have changed it. `masks` show whether whole frames were exported.
            narrowest, *_ = regions = list(visible_by_digest.values())
            fits = exported_digest and not any((x > narrowest).any() for x in masks.values())
            visible = narrowest if fits else regions[-1]
        masks = _restore_hidden_pixels(masks, stored, visible)
        encoded, import_digest = frame_store.encode_masks(masks), compute_mask_digest(masks)
        self.changes[frame.label.id] = lambda: self._frames.save_masks(
            frame, encoded, self._author, import_digest
        )
        return "updated"

    def _plan_addition(
        self, label_id: str, surgery: str, entry: CocoImage, masks: Masks, image: bytes
    ) -> ImportStatus:
        (file := self._staging_directory / label_id).write_bytes(image)
        try:
            rgb = read_image(file)
        except InputError as error:
            name = f"{self._upload.name}: {entry.file_name[:100]}"
            raise InputError(str(error).replace(str(file), name)) from error
        if rgb.shape[1::-1] != entry.size:
            raise self._build_size_error(entry)
        size = frame_store.compute_stored_size(entry.size)
        file.write_bytes(encode_jpeg(resize_antialiased(rgb, size), frame_store.JPEG_QUALITY))
        unoccluded = self._upload.read_unoccluded_masks(entry) if size == entry.size else {}
        if compute_mask_digest(unoccluded) == compute_mask_digest(masks):
            masks = unoccluded
        label = FrameLabel(id=label_id, state="done", size=size, by=self._author)
        label.masks = frame_store.encode_masks(masks)
        label.import_digest = compute_mask_digest(masks)
        # A frame whose draft was removed returns to its case, so that both are deleted together.
        owner = self._cases.get(surgery, IMPORTED)
        label.surgery = surgery if owner == IMPORTED else ""
        self.changes[label_id] = lambda: self._frames.add_frame(owner, label, file.read_bytes())
        return "added"

    def _build_size_error(self, entry: CocoImage) -> InputError:
        cause = f"the labels of {entry.file_name[:100]} are not of its size"
        return InputError(f"{self._upload.name}: {cause}")


def _restore_hidden_pixels(imported: Masks, stored: Masks, visible: np.ndarray) -> Masks:
    """Keep what the export omitted: pixels outside `visible`, and anatomy under instruments."""
    exported = apply_occlusion({name: mask & visible for name, mask in stored.items()})
    instruments = (mask for name, mask in stored.items() if name not in ANATOMY)
    hidden_anatomy = np.any([~visible, *instruments], axis=0)
    hidden = [
        (name, mask & (hidden_anatomy if name in ANATOMY else ~visible))
        for name, mask in stored.items()
        if name in imported or name not in exported  # Otherwise the user deleted it.
    ]
    return merge_by_label([*imported.items(), *hidden])


def _resize_masks(entry: CocoImage) -> Masks:
    size = frame_store.compute_stored_size(entry.size)
    masks = merge_by_label(entry.decode_masks()).items()
    return {name: resize_antialiased(x.view(np.uint8) * 255, size) > 127 for name, x in masks}


def _parse_path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))
