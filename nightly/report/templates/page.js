"use strict";

async function copy(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page served over plain HTTP has no clipboard.
    getSelection().selectAllChildren(command);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// Not every browser opens the folds round a link's target.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  return target;
}

addEventListener("click", ({ target }) => {
  if (target.matches(".command button")) copy(target);
  // The browser scrolls, after it has noted where Back must return to.
  if (target.matches(".grid a")) reveal(target.hash);
});
reveal(location.hash)?.scrollIntoView();
