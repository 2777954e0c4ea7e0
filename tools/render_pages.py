"""Renders the built-in pages again, from the built-in text. It needs Debian's fonts-noto-cjk and fonts-liberation."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

DATASETS = Path(__file__).parent.parent / "paddle_quant_plugin" / "datasets"
FONTS = Path("/usr/share/fonts")
SIZE = (768, 960)
MARGIN = 36
SIMPLIFIED_CHINESE = 2  # the index of that face in Noto's collections

Colour = tuple[int, int, int]
Box = tuple[int, int, int, int]


class Style(NamedTuple):
    """`shade` is how much darker one corner is than the opposite one, as in a photo. `tilt` is in degrees."""

    paper: Colour
    inks: list[Colour]
    family: str
    sizes: tuple[int, int]
    columns: int = 1
    is_ruled: bool = False
    blur: float = 0.0
    noise: float = 0.0
    shade: float = 0.0
    tilt: float = 0.0


BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
# Every fourth page is held out, so the extremes come in the other places.
STYLES = [
    Style(WHITE, [BLACK], "Serif", (13, 19)),
    Style((28, 30, 38), [(235, 235, 235), (120, 190, 255), (250, 200, 90)], "Sans", (14, 28)),
    Style((214, 200, 168), [(50, 40, 30)], "Serif", (17, 24), blur=0.9, noise=5, shade=0.4, tilt=2.0),
    Style((250, 250, 246), [BLACK, (20, 50, 140)], "Sans", (14, 24), blur=0.4),
    Style(WHITE, [BLACK, (190, 20, 20)], "Sans", (12, 22), columns=2, is_ruled=True, blur=0.3),
    Style((170, 215, 235), [(150, 20, 60), (10, 70, 30), WHITE], "Sans", (22, 54), noise=4, shade=0.2),
    Style((228, 228, 228), [(95, 95, 105)], "Mono", (14, 22), blur=0.7, noise=4),
    Style((240, 226, 210), [(40, 40, 60)], "Serif", (16, 30), blur=0.6, noise=3, shade=0.15),
]


def is_chinese(text: str) -> bool:
    return any("一" <= character <= "鿿" for character in text)


def font_for(text: str, style: Style, draw: random.Random) -> ImageFont.FreeTypeFont:
    size = draw.randint(*style.sizes)
    weight = "Bold" if draw.random() < 0.2 else "Regular"
    if is_chinese(text):
        family = "Serif" if style.family == "Serif" else "Sans"
        return ImageFont.truetype(FONTS / f"opentype/noto/Noto{family}CJK-{weight}.ttc", size, SIMPLIFIED_CHINESE)
    return ImageFont.truetype(FONTS / f"truetype/liberation/Liberation{style.family}-{weight}.ttf", size)


def excerpt(paragraph: str, font: ImageFont.FreeTypeFont, width: float, draw: random.Random) -> str:
    separator = "" if is_chinese(paragraph) else " "
    pieces = paragraph.split() if separator else list(paragraph)
    pieces = pieces[draw.randrange(len(pieces) // 2 + 1) :]
    while len(pieces) > 1 and font.getlength(separator.join(pieces)) > width:
        pieces.pop()
    return separator.join(pieces).strip()


def write_lines(page: Image.Image, style: Style, languages: list[list[str]], draw: random.Random) -> Iterator[Box]:
    """Yields each line's box, with the margin that a detector would leave."""
    pen = ImageDraw.Draw(page)
    width = (page.width - 2 * MARGIN) // style.columns
    row_height = 2 * style.sizes[1] if style.columns == 1 else 3 * style.sizes[1]
    for top in range(MARGIN, page.height - MARGIN - row_height, row_height):
        for left in range(MARGIN, page.width - MARGIN - width + 1, width):
            paragraph = draw.choice(draw.choice(languages))
            font = font_for(paragraph, style, draw)
            text = excerpt(paragraph, font, (width - 24) * draw.choice([0.25, 0.5, 0.8, 1]), draw)
            place = (left + 10, top + 6)
            pen.text(place, text, draw.choice(style.inks), font)
            if style.is_ruled:
                pen.rectangle((left, top - 8, left + width, top - 8 + row_height), outline=BLACK)
            x0, y0, x1, y1 = map(int, pen.textbbox(place, text, font))
            spare = draw.randint(2, 2 + style.sizes[0] // 3)
            yield x0 - spare, y0 - spare, x1 + spare, y1 + spare


def weathered(page: Image.Image, style: Style) -> Image.Image:
    page = page.rotate(style.tilt, Image.Resampling.BICUBIC, fillcolor=(70, 60, 50))
    pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(style.blur)), float)
    rows, columns = np.ogrid[0 : 0.5 : page.height * 1j, 0 : 0.5 : page.width * 1j]
    pixels = pixels * (1 - style.shade * (rows + columns))[..., None]
    pixels += np.random.default_rng(0).normal(0, style.noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def main() -> None:
    paragraphs = [
        line for line in (DATASETS / "corpus/calibration.txt").read_text("utf-8").splitlines() if line.strip()
    ]
    chinese = [each for each in paragraphs if is_chinese(each)]
    english = [each for each in paragraphs if each.isascii() and len(each) > 40]
    draw = random.Random(0)
    boxes = {}
    for number, style in enumerate(STYLES, 1):
        page = Image.new("RGB", SIZE, style.paper)
        lines = list(write_lines(page, style, [chinese, english], draw))
        boxes[f"{number}.webp"] = [] if style.tilt else lines
        weathered(page, style).save(DATASETS / f"pages/{number}.webp", quality=70, method=6)
    (DATASETS / "pages/lines.json").write_text(json.dumps(boxes) + "\n")


if __name__ == "__main__":
    main()
