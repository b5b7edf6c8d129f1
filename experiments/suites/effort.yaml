title: Time against quality, on the demo
base: {data.source: demo}
grid: {effort: [0.1, 1, 5]}
