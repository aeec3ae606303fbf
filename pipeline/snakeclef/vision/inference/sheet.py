"""The picture of an `Explanation`: the photo, its Grad-CAM, and each selector's points."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from snakeclef.vision.inference.grad_cam import Explanation

TILE, GAP, LINE = 288, 8, 26
DIMMED = 0.25


def draw_sheet(pixels: np.ndarray, explanation: Explanation, title: str) -> Image.Image:
    photo = Image.fromarray(pixels).resize((TILE, TILE), Image.Resampling.BICUBIC)
    heat = Image.fromarray((255 * explanation.heat).astype(np.uint8)).resize(photo.size, Image.Resampling.BILINEAR)
    grey, coloured = photo.convert("L").convert("RGB"), ImageOps.colorize(heat, "navy", "yellow", "red")
    tiles = {"the centre view": photo, "Grad-CAM": Image.blend(grey, coloured, 0.5)}
    for number, kept in enumerate(explanation.kept, 1):
        mask = Image.fromarray(kept).resize(photo.size, Image.Resampling.NEAREST)
        dimmed = photo.point(lambda value: int(DIMMED * value))
        tiles[f"map {number}: {kept.sum():,} of {kept.size:,} points"] = Image.composite(photo, dimmed, mask)

    sheet = Image.new("RGB", (GAP + len(tiles) * (TILE + GAP), TILE + 2 * LINE + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    pen.text((GAP, GAP), title, "black", font)
    for place, (caption, tile) in enumerate(tiles.items()):
        left = GAP + place * (TILE + GAP)
        sheet.paste(tile, (left, LINE + GAP))
        pen.text((left, LINE + GAP + TILE + 3), caption, "black", font)
    return sheet
