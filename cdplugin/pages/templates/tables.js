for (const heading of document.querySelectorAll("thead th:has(button)")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of table.querySelectorAll("th")) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    for (const section of table.tBodies) {
      const rows = [...section.querySelectorAll("tr:not(.heading)")].sort((rowA, rowB) => {
        const [a, b] = [rowA, rowB].map((row) => row.cells[heading.cellIndex]);
        const [x, y] = [a.dataset.value, b.dataset.value];
        if (x === undefined && y === undefined) return sign * a.textContent.localeCompare(b.textContent);
        if (x === undefined || y === undefined) return x === undefined ? 1 : -1; // unknown values stay last
        return sign * (x - y);
      });
      section.append(...rows);
    }
  });
}

// A table that does not fit is set more tightly, and if that is not enough, as a card for each row.
function fitTables() {
  for (const place of document.querySelectorAll(".scroll")) {
    place.classList.remove("tight", "cards");
    for (const layout of ["tight", "cards"]) {
      if (place.scrollWidth > place.clientWidth) place.classList.add(layout);
    }
  }
}
fitTables();
for (const event of ["resize", "beforeprint"]) addEventListener(event, fitTables);
