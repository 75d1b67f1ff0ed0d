"""Distinguishes the cards and recipes that tf_nlm wrote from a user's files of those names."""

import re
from pathlib import Path

from tf_nlm.common.atomic_files import compute_sha256
from tf_nlm.zoo.manifest import CARD, DOCUMENT_CHECKSUMS, MANIFEST, RECIPE, Manifest
from tf_nlm.zoo.registry import BUNDLED_DIRECTORY

# Earlier releases stored no checksums of these files, but generated them from fixed templates.
_LEGACY_TEMPLATES = {
    CARD: re.compile(
        rb"# Model card\n\n"
        rb"(A `\w+` of [\d,]+ parameters( and [\d,]+ tokens)?|[\d,]+ word vectors of width \d+)"
        rb", trained by `recipe\.toml`\."
        rb"( These are the weights of epoch \d+, the best on the validation text after \d+ of \d+ "
        rb"epochs, which took [\d.]+ minutes on (a GPU|\d+ \w+ cores)\.)?\n"
        rb"(\n\| split [\w |]+\n[- |]+\n(\| (valid|test) [-\d.naif |]+\n)+)?"
    ),
    RECIPE: re.compile(
        rb"(\w+ = .*\n)*\n\[data\]\nname = .*\n(\w+ = .*\n)+"
        rb"(\n\[\w+\]\n([\w.]+ = .*\n)+)+"
    ),
}


def is_generated_document(path: Path) -> bool:
    """Whether `path`, a card or recipe in a model directory, is unchanged since tf_nlm wrote it."""
    if path.is_symlink() or not path.is_file():
        return False
    checksum, manifest_path = compute_sha256(path), path.with_name(MANIFEST)
    if manifest_path.exists():
        manifest = Manifest.read(path.parent)
        # The directory may be a copy of an entry.
        for bundled in BUNDLED_DIRECTORY.glob(f"*/{path.name}"):
            if compute_sha256(bundled) == checksum and _has_manifest(bundled.parent, manifest):
                return True
        if not manifest.training or DOCUMENT_CHECKSUMS in manifest.training:
            return bool(checksum == manifest.training.get(DOCUMENT_CHECKSUMS, {}).get(path.name))
        # A recipe with an edited value still matches the template.
        if path.name == RECIPE and path.stat().st_mtime_ns > manifest_path.stat().st_mtime_ns:
            return False
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return _LEGACY_TEMPLATES[path.name].fullmatch(content) is not None


def _has_manifest(directory: Path, manifest: Manifest) -> bool:
    return (directory / MANIFEST).exists() and Manifest.read(directory) == manifest
