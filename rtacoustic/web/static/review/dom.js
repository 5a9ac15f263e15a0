// @ts-check
// Typed element lookup, and the error notice.

/**
 * Returns the element that matches `selector`, which must be a `type`.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} parent
 */
export function getTypedElement(selector, type, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} is not a ${type.name}`);
  return element;
}

/** @type {(selector: string, parent?: ParentNode) => HTMLElement} */
export const getElement = (selector, parent) => getTypedElement(selector, HTMLElement, parent);

/** Shows `error` at the top of the page. @param {unknown} error */
export function showError(error) {
  if (error instanceof DOMException && error.name === "AbortError") return;
  const notice = document.createElement("p");
  notice.dataset.tone = "fault";
  notice.textContent = error instanceof Error ? error.message : String(error);
  getElement("#notices").replaceChildren(notice);
}

export function clearError() {
  getElement("#notices").replaceChildren();
}
