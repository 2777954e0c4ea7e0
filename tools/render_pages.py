"""Renders the built-in pages again, from the built-in text. It needs Debian's fonts-noto-cjk and fonts-liberation."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

DATASETS = Path(__file__).parent.parent / "paddle_quant_plugin" / "datasets"
FONTS = Path("/usr/share/fonts")
CALIBRATION_SIZE = (768, 960)
EVALUATION_SIZE = (448, 448)
MARGIN = 20
SIMPLIFIED_CHINESE = 2  # the index of that face in Noto's collections

Colour = tuple[int, int, int]
Corners = list[tuple[float, float]]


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
CALIBRATION_STYLES = [
    Style(WHITE, [BLACK], "Serif", (13, 19)),
    Style((28, 30, 38), [(235, 235, 235), (120, 190, 255), (250, 200, 90)], "Sans", (14, 28)),
    Style((214, 200, 168), [(50, 40, 30)], "Serif", (17, 24), blur=0.9, noise=5, shade=0.4, tilt=2.0),
    Style(WHITE, [BLACK, (190, 20, 20)], "Sans", (12, 22), columns=2, is_ruled=True, blur=0.3),
    Style((170, 215, 235), [(150, 20, 60), (10, 70, 30), WHITE], "Sans", (22, 54), noise=4, shade=0.2),
    Style((228, 228, 228), [(95, 95, 105)], "Mono", (14, 22), blur=0.7, noise=4),
]
# These are small and worn, since a damaged model still reads clean print.
EVALUATION_STYLES = [
    Style(WHITE, [BLACK], "Serif", (10, 12)),
    Style(WHITE, [BLACK], "Sans", (10, 12), columns=2, blur=0.4),
    Style((250, 250, 246), [BLACK, (20, 50, 140)], "Sans", (10, 12), columns=2, blur=0.6),
    Style((240, 226, 210), [(40, 40, 60)], "Serif", (12, 15), blur=0.7, noise=5, shade=0.2),
    Style((225, 225, 220), [(120, 120, 130)], "Mono", (10, 12), columns=2, blur=0.6, noise=5),
    Style((40, 44, 52), [(200, 200, 200), (150, 200, 120)], "Mono", (10, 12), blur=0.4),
    Style(WHITE, [BLACK, (190, 20, 20)], "Serif", (11, 14), columns=2, is_ruled=True, blur=0.5),
    Style((200, 190, 170), [(70, 60, 50)], "Sans", (13, 16), blur=0.9, noise=7, shade=0.4, tilt=-2.5),
    Style((235, 200, 90), [(160, 30, 30), (20, 60, 120)], "Sans", (16, 28), blur=1.0, noise=6, shade=0.3),
    Style((215, 220, 225), [(60, 60, 70)], "Serif", (11, 13), blur=0.8, noise=8),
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


def write_lines(page: Image.Image, style: Style, languages: list[list[str]], draw: random.Random) -> Iterator[dict]:
    """Yields each line's label, whose box has the margin that a detector would leave."""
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
            x0, y0, x1, y1 = x0 - spare, y0 - spare, x1 + spare, y1 + spare
            yield {"transcription": text, "points": tilted([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], page, style)}


def tilted(corners: Corners, page: Image.Image, style: Style) -> Corners:
    centre = complex(*page.size) / 2
    turn = complex(math.cos(math.radians(style.tilt)), -math.sin(math.radians(style.tilt)))
    turned = [centre + (complex(*corner) - centre) * turn for corner in corners]
    return [(round(each.real), round(each.imag)) for each in turned]


def weathered(page: Image.Image, style: Style) -> Image.Image:
    page = page.rotate(style.tilt, Image.Resampling.BICUBIC, fillcolor=(70, 60, 50))
    pixels = np.asarray(page.filter(ImageFilter.GaussianBlur(style.blur)), float)
    rows, columns = np.ogrid[0 : 0.5 : page.height * 1j, 0 : 0.5 : page.width * 1j]
    pixels = pixels * (1 - style.shade * (rows + columns))[..., None]
    pixels += np.random.default_rng(0).normal(0, style.noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def render(purpose: str, styles: list[Style], size: tuple[int, int]) -> None:
    """Writes the pages for calibration or for evaluation, each from that text, and their list in PaddleOCR's format."""
    paragraphs = [line for line in (DATASETS / f"corpus/{purpose}.txt").read_text("utf-8").splitlines() if line.strip()]
    chinese = [each for each in paragraphs if is_chinese(each)]
    english = [each for each in paragraphs if each.isascii() and len(each) > 40]
    draw = random.Random(0)
    rows = []
    for number, style in enumerate(styles, 1):
        page = Image.new("RGB", size, style.paper)
        labels = list(write_lines(page, style, [chinese, english], draw))
        name = f"{purpose}-{number}.webp"
        rows.append(f"{name}\t{json.dumps(labels, ensure_ascii=False)}\n")
        weathered(page, style).save(DATASETS / "pages" / name, quality=70, method=6)
    (DATASETS / f"pages/{purpose}.txt").write_text("".join(rows), "utf-8")


def main() -> None:
    render("calibration", CALIBRATION_STYLES, CALIBRATION_SIZE)
    render("evaluation", EVALUATION_STYLES, EVALUATION_SIZE)


if __name__ == "__main__":
    main()
