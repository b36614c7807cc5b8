foldLongTexts([...document.querySelectorAll(".example")]);
