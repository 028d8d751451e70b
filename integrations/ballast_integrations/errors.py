import importlib.util


class RefusalError(Exception):
    """Trying again would not help. The message is for the user."""


def require(*packages: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise RefusalError(
                f"the package `{package}` is not installed. Install it with pip, or in a checkout "
                "with `./dev extras`."
            )
