// A canvas to draw on. It keeps the strokes, which the server draws again at each model's size.

const LONGER_SIDE = 512; // Pixels.

export class Pad {
  strokes = [];

  /** `width` gives the pen's, as a share of the canvas's longer side. */
  constructor(canvas, colour, width) {
    Object.assign(this, { canvas, colour });
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.strokes.push({ points: [], width: width() });
      this.#extend(event);
    };
    canvas.onpointermove = (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) this.#extend(event);
    };
    document.getElementById(`${canvas.id}-undo`).onclick = () => this.keep(-1);
    document.getElementById(`${canvas.id}-clear`).onclick = () => this.keep(0);
  }

  /** Give the canvas the proportions of an image. Its strokes stretch with it. */
  reshape(width, height) {
    const scale = LONGER_SIDE / Math.max(width, height);
    Object.assign(this.canvas, { width: scale * width, height: scale * height });
    this.#paint();
  }

  keep(count) {
    this.strokes = this.strokes.slice(0, count);
    this.#paint();
  }

  #extend({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    const point = [(clientX - left) / width, (clientY - top) / height];
    this.strokes.at(-1).points.push(point.map((share) => Math.min(1, Math.max(0, share))));
    this.#paint();
  }

  #paint() {
    const { width, height } = this.canvas;
    const pen = this.canvas.getContext("2d");
    pen.clearRect(0, 0, width, height);
    Object.assign(pen, { strokeStyle: this.colour, lineCap: "round", lineJoin: "round" });
    for (const stroke of this.strokes) {
      pen.lineWidth = stroke.width * Math.max(width, height);
      pen.beginPath();
      // The first point twice, so that a click leaves a dot.
      for (const [x, y] of [stroke.points[0], ...stroke.points]) pen.lineTo(x * width, y * height);
      pen.stroke();
    }
  }
}
