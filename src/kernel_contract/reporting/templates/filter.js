// Each control is named after a data attribute of the items, which holds one value to a line.
const form = document.getElementById("filters");
const items = [...document.querySelectorAll("[data-item]")];

function filter() {
  const { text: search, ...chosen } = Object.fromEntries(new FormData(form));
  const text = search.toLowerCase();
  const wanted = Object.entries(chosen).filter(([, value]) => value);
  let shown = 0;
  for (const item of items) {
    const matches =
      wanted.every(([name, value]) => item.dataset[name].split("\n").includes(value)) &&
      (!text || item.textContent.toLowerCase().includes(text));
    item.hidden = !matches;
    shown += matches;
  }
  form.elements.count.value = `${shown} shown`;
}

form.addEventListener("input", filter);
form.addEventListener("change", filter);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("pageshow", filter);
