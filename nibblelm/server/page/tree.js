// Trees that describe part of the document. A node is a string or an `element`, so that text
// enters the document only as text nodes, and is never read as HTML.

export function element(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

/**
 * Changes the children of `parent` from the nodes `before` to the nodes `after`. What is the same
 * stays in place, so a selection, the focus or a click in progress survives a growing reply.
 */
export function patch(parent, before, after) {
  const children = [...parent.childNodes];
  after.forEach((node, at) => {
    const [child, old] = [children[at], before[at]];
    if (!child) parent.append(build(node));
    else if (!isSameKind(old, node)) child.replaceWith(build(node));
    else if (node.tag) patch(child, old.children, node.children);
    else if (node !== old) rewrite(child, node);
  });
  for (const child of children.slice(after.length)) child.remove();
}

function build(node) {
  if (!node.tag) return new Text(node);
  const built = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) built.setAttribute(name, value);
  for (const child of node.children) built.append(build(child));
  return built;
}

function isSameKind(one, other) {
  return (
    one.tag === other.tag && JSON.stringify(one.attributes) === JSON.stringify(other.attributes)
  );
}

function rewrite(textNode, text) {
  const old = textNode.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  textNode.replaceData(same, old.length - same, text.slice(same));
}
