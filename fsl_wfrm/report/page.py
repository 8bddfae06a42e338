"""The one writer of self-contained HTML pages. Their markup is in templates/."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fsl_wfrm.runtime.atomic import replacing

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters["data_url"] = lambda image, kind: (
    f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
)


def page(template: str, title: str, **data: object) -> str:
    text = _TEMPLATES.get_template(template).render(title=title, **data)
    # Plain ASCII survives whatever encoding the shell redirects it in.
    return text.encode("ascii", "xmlcharrefreplace").decode()


def write_page(path: Path, text: str) -> None:
    with replacing(path, "an HTML page") as temporary:
        temporary.write_text(text)
