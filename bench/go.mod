module github.com/berth/berth/bench

go 1.26.0

require (
	github.com/berth/berth v0.0.0
	golang.org/x/sys v0.50.0
)

require (
	github.com/ebitengine/purego v0.11.3 // indirect
	github.com/pelletier/go-toml/v2 v2.4.3 // indirect
	golang.org/x/text v0.42.0 // indirect
)

replace github.com/berth/berth => ../

tool github.com/berth/berth/bench/schedule
