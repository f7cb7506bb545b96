// A key clicks the element that names it. A second key before the next page would overwrite the mark.
let isLeaving = false;
addEventListener("submit", () => (isLeaving = true));
addEventListener("pageshow", () => (isLeaving = false));
addEventListener("keydown", (event) => {
  if (isLeaving || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target !== document.body) return;
  const named = (each) => each.dataset.key === event.key.toLowerCase();
  const element = [...document.querySelectorAll("[data-key]")].find(named);
  if (!element) return;
  event.preventDefault();
  element.click();
});
