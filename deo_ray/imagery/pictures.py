"""Pictures for people: true-colour previews, class colours and legends."""

import colorsys
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from deo_ray import storage
from deo_ray.bands import RGB, TRUE_COLOUR_WHITE, Units
from deo_ray.imagery.grid import Grid
from deo_ray.imagery.scene import Pixels, Scene

Colour = tuple[int, int, int]
PREVIEW_SIDE = 768
LINE = 20
_FAMILIAR: dict[str, Colour] = {
    "background other unchanged": (60, 60, 60),
    "water river sea lake sealake": (56, 120, 210),
    "forest tree trees woodland": (30, 110, 60),
    "grass pasture vegetation": (140, 200, 90),
    "crop crops cropland farm annualcrop": (235, 200, 90),
    "building buildings built-up residential changed foreground": (220, 60, 50),
    "road highway motorway": (190, 190, 190),
}
_SPARE: list[Colour] = [(230, 130, 30), (150, 90, 200), (0, 190, 190), (230, 120, 190), (140, 90, 60), (170, 170, 30)]


def class_colours(names: Sequence[str]) -> list[Colour]:
    """The colour that people expect where the name has one, and otherwise one that no other class has."""
    colours: list[Colour] = []
    for index, name in enumerate(names):
        familiar = [colour for words, colour in _FAMILIAR.items() if name.lower().split()[-1] in words.split()]
        red, green, blue = (
            round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 0.95 - index % 3 * 0.2)
        )
        colours.append(next((colour for colour in (*familiar, *_SPARE) if colour not in colours), (red, green, blue)))
    return colours


def true_colour(pixels: Pixels) -> Image.Image:
    """Nodata is transparent. Without red, green and blue, the first band is drawn in grey."""
    shown = [pixels.bands.index(band) for band in RGB] if set(RGB) <= set(pixels.bands) else [0, 0, 0]
    values = pixels.values[shown]
    if pixels.units is Units.REFLECTANCE:
        white = max(TRUE_COLOUR_WHITE, np.percentile(values, 98))
        values = (255 * (values / white).clip(0, 1) ** 0.7).astype(np.uint8)
    return Image.fromarray(np.dstack([*values, pixels.valid * np.uint8(255)]))


def thumbnail_size(grid: Grid, side: int = PREVIEW_SIDE) -> tuple[int, int]:
    zoom = min(1, side / max(grid.width, grid.height))
    return max(1, round(grid.width * zoom)), max(1, round(grid.height * zoom))


def scene_picture(scene: Scene, side: int = PREVIEW_SIDE, on: Grid | None = None) -> Image.Image:
    bands = RGB if set(RGB) <= set(scene.bands) else scene.bands[:1]
    return true_colour(scene.read(bands=bands, grid=on or Grid(*thumbnail_size(scene.grid, side))))


def class_picture(indices: np.ndarray, colours: Sequence[Colour]) -> Image.Image:
    """An index past the colours is transparent."""
    table = np.array([*((*colour, 255) for colour in colours), (0, 0, 0, 0)], np.uint8)
    return Image.fromarray(table[np.minimum(indices.astype(int), len(colours))])


def heat_picture(values: np.ndarray) -> Image.Image:
    """Values from 0 to 1, from dark blue to yellow."""
    stops = np.array([(40, 20, 90), (35, 140, 140), (250, 230, 40)])
    return Image.fromarray(np.dstack([np.interp(values, (0, 0.5, 1), channel) for channel in stops.T]).astype(np.uint8))


def sheet(
    rows: Sequence[Sequence[tuple[str, Image.Image]]], legend: Sequence[tuple[str, Colour]] = (), least: int = 256
) -> Image.Image:
    """Titled panels in rows, each at least `least` pixels on its long side, with a legend on the right."""
    font, first = ImageFont.load_default(14), rows[0][0][1]
    zoom = max(1, least / max(first.size))
    size = (max(1, round(first.width * zoom)), max(1, round(first.height * zoom)))
    step = (max(size[0], least // 2) + 8, size[1] + LINE + 8)
    left = 8 + step[0] * max(map(len, rows))
    width = left + max((int(font.getlength(text[:60])) + 34 for text, _ in legend), default=0)
    canvas = Image.new("RGB", (width, max(step[1] * len(rows), LINE * (len(legend) + 2))), "white")
    draw = ImageDraw.Draw(canvas)
    for row, panels in enumerate(rows):
        for column, (title, panel) in enumerate(panels):
            x, y = 8 + column * step[0], row * step[1]
            while font.getlength(title) > step[0] - 8:
                title = title[:-1]
            draw.text((x, y + 2), title, "black", font)
            scaled = panel.convert("RGBA").resize(size, Image.Resampling.NEAREST)
            canvas.paste(scaled, (x, y + LINE), scaled)
    for line, (text, colour) in enumerate(legend, 1):
        draw.rectangle((left, line * LINE, left + 16, line * LINE + 15), colour, "black")
        draw.text((left + 24, line * LINE), text[:60], "black", font)
    return canvas


def confusion_picture(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Each row is a true class, and shows where its share went, in percent."""
    font, cell = ImageFont.load_default(12), 34 if len(names) <= 48 else 14
    margin = max(int(font.getlength(name[:30])) for name in names) + 16
    side = margin + cell * len(names) + 8
    canvas = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(canvas)
    for index, name in enumerate(names):
        draw.text((margin - 6, margin + (index + 0.5) * cell), name[:30], "black", font, "rm")
        title = Image.new("RGB", (margin - 6, cell), "white")
        ImageDraw.Draw(title).text((0, cell / 2), name[:30], "black", font, "lm")
        canvas.paste(title.rotate(90, expand=True), (margin + index * cell, 0))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    canvas.paste(heat_picture(shares).resize((cell * len(names),) * 2, Image.Resampling.NEAREST), (margin, margin))
    draw.text((4, 4), "rows: true\ncolumns:\npredicted", "grey", ImageFont.load_default(10))
    for (row, column), share in np.ndenumerate(shares) if cell > 14 else ():
        place = (margin + (column + 0.5) * cell, margin + (row + 0.5) * cell)
        draw.text(place, f"{100 * share:.0f}", "black" if share > 0.6 else "white", font, "mm")
    return canvas


def png_bytes(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def save_picture(picture: Image.Image, location: storage.Location) -> None:
    storage.write_bytes(storage.absolute(location), png_bytes(picture))
