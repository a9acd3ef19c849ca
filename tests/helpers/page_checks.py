"""What several tests of report.html put into the page, or read from it."""

MARKUP = "</script></pre></title>\"'><img src=x onerror=alert(1)><script>alert(1)</script><!--{{7*7}}&lt;"
FIND_LOW_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const luminance = (colour) => channels(colour).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, at) => sum + c * [0.2126, 0.7152, 0.0722][at], 0.05);
  const background = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? background(element.parentElement) : colour;
  };
  return [...document.querySelectorAll("body :not(script)")]
    .filter((e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
    .filter((e) => Math.abs(Math.log(luminance(getComputedStyle(e).color) / luminance(background(e))))
      < Math.log(4.5))
    .map((e) => e.outerHTML);
}"""


def grid_text(page):
    return [row.locator("th, td").all_text_contents() for row in page.locator("#grid tbody tr").all()]


def percent_spans(within, selector):
    """Return the start and the width of bars in a page or one of its tracks, as percentages of a lane."""
    whole = within.locator(".lanes").first.bounding_box()
    boxes = [element.bounding_box() for element in within.locator(f"{selector}:not(.legend)").all()]
    return [[round(100 * n / whole["width"]) for n in (box["x"] - whole["x"], box["width"])] for box in boxes]
