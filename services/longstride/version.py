"""The version of Longstride that runs."""

from importlib import metadata


def package_version() -> str:
    try:
        return metadata.version("longstride")
    except metadata.PackageNotFoundError:  # The package runs from a checkout and is not installed.
        return "unknown"
