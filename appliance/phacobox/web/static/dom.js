// DOM helpers.

export const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

export function delegateEvent(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

export function createElement(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export const sleep = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));

export function showToast(text) {
  const message = createElement("p", "toast", text);
  document.getElementById("toasts").replaceChildren(message);
  setTimeout(() => message.remove(), 6000);
}
