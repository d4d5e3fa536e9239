"use strict";

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const cell = (row) => row.cells[heading.cellIndex];
  const numeric = "value" in cell(body.rows[0]).dataset;
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  const order = numeric
    ? (a, b) => cell(a).dataset.value - cell(b).dataset.value
    : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const rows = [...body.rows].sort(descending ? (a, b) => order(b, a) : order);
  for (const row of rows) body.append(row);
}

function zoomTo(target) {
  const { left, share } = target.dataset;
  for (const box of target.parentElement.children) {
    const start = Math.max((box.dataset.left - left) / share, 0);
    const end = Math.min((box.dataset.left - left) / share + box.dataset.share / share, 1);
    box.hidden = end - start < 1e-4;
    box.style.left = `${start * 100}%`;
    box.style.width = `${(end - start) * 100}%`;
  }
}

for (const heading of document.querySelectorAll("th")) {
  heading.tabIndex = 0;
  heading.addEventListener("click", () => sortBy(heading));
  heading.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(heading));
}
for (const box of document.querySelectorAll("#flame button")) {
  box.addEventListener("click", () => zoomTo(box));
}
document.querySelector("#filter")?.addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of document.querySelectorAll(".by-op tbody tr")) {
    const words = [...row.querySelectorAll("td:not([data-value])")];
    row.hidden = !words.some((cell) => cell.textContent.toLowerCase().includes(wanted));
  }
});
