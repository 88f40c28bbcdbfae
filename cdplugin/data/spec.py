"""How a scan or an audit is asked to read a table."""

from dataclasses import dataclass

from cdplugin.core.options import Missing
from cdplugin.data.formats.source import Reading


@dataclass(frozen=True)
class Request:
    """Each field is the option of the dataset `table` that has its name, so a run can read the table alike."""

    text: str | None = None
    image: str | None = None
    features: str | None = None
    label: str | None = None
    attribute: str | None = None
    split: str | None = None
    pair: str | None = None
    masks: str | None = None
    label_map: str | None = None
    threshold: float | None = None
    missing: Missing = "error"
    encoding: str | None = None
    header: bool = True

    @property
    def reading(self) -> Reading:
        return Reading(self.encoding, self.header)
