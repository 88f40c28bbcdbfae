for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    for (const other of table.querySelectorAll("th")) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const rows = [...table.tBodies[0].rows].sort((rowA, rowB) => {
      const [a, b] = [rowA, rowB].map((row) => row.cells[heading.cellIndex]);
      const [x, y] = [a.dataset.value, b.dataset.value];
      if (x === undefined && y === undefined) return sign * a.textContent.localeCompare(b.textContent);
      if (x === undefined || y === undefined) return x === undefined ? 1 : -1; // unknown values stay last
      return sign * (x - y);
    });
    table.tBodies[0].append(...rows);
  });
}
