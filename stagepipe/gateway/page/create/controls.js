// Draws a list of fields as labelled controls.

import { find, setText, setValue, syncList, syncOptions } from "../dom.js";
import { wordFor } from "./fields.js";

const templateOf = (field) => (field.isText ? "#text-template" : field.choices ? "#choice-template" : "#field-template");

export function showControls(list, fields, values) {
  syncList(list, fields, {
    template: templateOf,
    key: (field) => field.name + templateOf(field),
    create(label, field) {
      const control = label.lastElementChild;
      control.name = field.name;
      if (field.keyboard) control.inputMode = field.keyboard;
      if (field.suggestions) control.setAttribute("list", field.suggestions);
      setText(find("span", label), field.label);
    },
    update(label, { name, choices, usual, isText }) {
      const control = label.lastElementChild;
      if (choices) {
        const blank = usual === undefined ? "default" : `default (${wordFor(usual)})`;
        syncOptions(control, [["", blank], ...choices.map((choice) => [choice, wordFor(choice)])]);
      } else if (!isText) {
        control.placeholder = usual ?? "auto";
      }
      // A text starts as its default, so that it can be edited or emptied.
      setValue(control, values[name] ?? (isText ? (usual ?? "") : ""));
    },
  });
}
