// Keeps the cell dialog in step with the browser's history. The URL's fragment names the open cell, so that
// a link to it can be shared. Each cell that is opened adds one entry, and closing takes those entries back.

let opener = null, isClosing = false;

const cellOfFragment = (fragment) => cellsByNumber.get(Number(fragment.match(/^#cell-(\d+)$/)?.[1]));

function openCell(cell) {
  if (!dialog.open) opener = document.activeElement;
  const openedCells = (dialog.open ? history.state?.openedCells ?? 0 : 0) + 1;
  history.pushState({ ...history.state, openedCells }, "", `#cell-${cell.number}`);
  showCell(cell);
}

function closeCell() {
  if (isClosing) return;
  isClosing = true;
  if (history.state?.openedCells) history.go(-history.state.openedCells);
  else followUrl();
}

function followUrl() {
  // A page that was opened at a cell has no earlier entry without one.
  if (isClosing && cellOfFragment(location.hash)) history.replaceState(history.state, "", location.href.split("#")[0]);
  isClosing = false;
  saveView();
  const cell = cellOfFragment(location.hash);
  if (cell) showCell(cell);
  else dialog.close();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a"), cell = link && cellOfFragment(link.getAttribute("href"));
  if (cell && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    link.focus({ preventScroll: true });
    openCell(cell);
  } else if (event.target === dialog && event.clientX < dialog.offsetLeft) closeCell();
});
dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  closeCell();
});
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  // A browser may close the dialog although its `cancel` event was prevented.
  if (cellOfFragment(location.hash)) closeCell();
  opener?.focus({ preventScroll: true });
});
addEventListener("popstate", followUrl);
followUrl();
