// Names and messages come from users' files, so they only ever go into textContent.

export const getElement = (id) => document.getElementById(id);
export const formatCount = (count) => count.toLocaleString("en");

// An empty `text` hides the element.
export function showMessage(id, text) {
  Object.assign(getElement(id), { textContent: text, hidden: !text });
}
