// Makes and updates elements. Strings only ever become text nodes, so data cannot become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

function present(children) {
  return children
    .flat(Infinity)
    .filter((child) => child !== false && child != null && child !== "");
}

// Children may be nested in arrays; false, null and "" are left out. A function is a handler.
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function update(node, model) {
  if (node.isEqualNode(model)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patch(node, [...model.childNodes]);
}

// Makes `parent` hold the like of `children`, touching only what differs, so that selection, focus
// and scroll outlive a poll. Nodes are matched by tag and data-key, in order. A node that is kept
// keeps its first handlers, so its key must cover whatever they capture.
export function patch(parent, ...children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = present(children).map((child) => {
    const model = child instanceof Node ? child : new Text(child);
    const kept = spare.get(identity(model))?.shift();
    if (kept) update(kept, model);
    return kept ?? model;
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
