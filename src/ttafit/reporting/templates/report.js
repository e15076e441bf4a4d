const getElement = (id) => document.getElementById(id);
const cases = JSON.parse(getElement("viewer-data").textContent);
const rows = [...document.querySelectorAll("#case-table tbody tr")];
const slider = getElement("slider");
let currentCase;

// The slices of a case are stacked vertically in one image, which is translated behind its frame.
function showSlice() {
  const indices = currentCase.slice_indices;
  for (const image of document.querySelectorAll("#viewer .frame img")) {
    image.style.transform = `translateY(${(-100 * slider.value) / indices.length}%)`;
  }
  getElement("position").textContent = `${indices[slider.value] + 1} of ${currentCase.slice_count}`;
}

function showCase(caseIndex) {
  currentCase = cases[caseIndex];
  rows.forEach((row, index) => row.classList.toggle("selected", index === caseIndex));
  getElement("case-name").textContent = currentCase.name + (currentCase.is_cropped ? " (detail)" : "");
  for (const panel of document.querySelectorAll("#viewer figure")) {
    const findChild = (selector) => panel.querySelector(selector);
    panel.hidden = !currentCase.files[panel.id];
    if (panel.hidden) continue;
    const dice = currentCase.dice[panel.id];
    findChild(".score").textContent = dice === undefined ? "" : `Dice ${dice.toFixed(3)}`;
    findChild(".frame").style.aspectRatio = currentCase.size.join(" / ");
    findChild(".image").src = currentCase.files.image;
    findChild(".mask").src = currentCase.files[panel.id];
    [findChild(".left").textContent, findChild(".top").textContent] = currentCase.edge_labels ?? ["", ""];
  }
  getElement("slice-control").hidden = currentCase.slice_indices.length < 2;
  slider.max = currentCase.slice_indices.length - 1;
  slider.value = currentCase.initial_position;
  showSlice();
}

rows.forEach((row, index) => row.addEventListener("click", () => showCase(index)));
for (const link of document.querySelectorAll("a[data-case]")) {
  link.addEventListener("click", () => showCase(cases.findIndex((entry) => entry.name === link.dataset.case)));
}
slider.addEventListener("input", showSlice);
getElement("show-masks").addEventListener("change", (event) => {
  for (const mask of document.querySelectorAll("#viewer .mask")) mask.hidden = !event.target.checked;
});
showCase(0);
