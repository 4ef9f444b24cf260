const form = document.getElementById("filters");
const samples = [...document.querySelectorAll("details")];

function filter() {
  const { outcome, gate, loose, text, count } = form.elements;
  const wanted = text.value.toLowerCase();
  let shown = 0;
  for (const sample of samples) {
    const matches =
      (!outcome.value || sample.dataset.outcome === outcome.value) &&
      sample.dataset.gates.includes(gate.value) &&
      (!loose.checked || "loose" in sample.dataset) &&
      (!wanted || sample.textContent.toLowerCase().includes(wanted));
    sample.hidden = !matches;
    shown += matches;
  }
  count.value = `${shown} shown`;
}

form.addEventListener("input", filter);
form.addEventListener("change", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
