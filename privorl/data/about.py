"""What the owner says about a data set, for its card."""

from privorl.data.keys import Keys, Text


class About(Keys, frozen=True):
    """The [about] section of a schema or a settings file. It counts as public."""

    title: Text | None = None
    description: Text | None = None
    curator: Text | None = None
    contact: Text | None = None
    license: Text | None = None

    later = ("title", "description", "curator", "contact", "license")
