for (const box of document.querySelectorAll(".facts")) {
  const rows = [...box.querySelectorAll("tbody tr")].map((row) => [
    row,
    [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase(),
  ]);
  const search = box.querySelector("input[type=search]");
  const onlyDiffering = box.querySelector("input[type=checkbox]");
  box.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const [row, text] of rows) {
      const wanted = !onlyDiffering?.checked || row.classList.contains("differs");
      row.hidden = !(wanted && words.every((word) => text.includes(word)));
    }
    box.querySelector("output").value = `${rows.filter(([row]) => !row.hidden).length} of ${rows.length}`;
  });
}
